"""The explained model, behind one small interface."""
