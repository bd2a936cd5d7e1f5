"""A first look at the package: ``python -m captum_amortized.demo``.

``reviews.txt`` holds 620 review sentences, model-written for this project. They have no labels,
because an explainer needs none.
"""
