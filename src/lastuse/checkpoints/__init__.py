"""Opening published weights: their formats, and the models that they go into."""
