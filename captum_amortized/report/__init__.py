"""An explainer's measured quality."""
