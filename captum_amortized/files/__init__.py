"""Reading and writing files so that a fault loses nothing and is named."""
