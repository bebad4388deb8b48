"""--training-state: what a trainer saved beside the weights, put on their canonical tensors, and laid out for
the trainer that resumes."""
