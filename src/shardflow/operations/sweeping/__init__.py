"""Finding the finished checkpoints under a folder, what is still to be done for each, and which releases go.
That is decided from listings, manifests and headers. Only a pruning reads weights."""
