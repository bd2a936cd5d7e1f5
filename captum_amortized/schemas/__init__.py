"""What an explainer learned about its inputs at ``fit``, and holds later inputs to."""
