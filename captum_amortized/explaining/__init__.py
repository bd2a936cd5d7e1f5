"""From a first estimate of the scores to explanations: refinement, read-outs and checks."""
