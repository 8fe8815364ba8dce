"""The tensors that autograd saves for the backward pass, held in fewer bytes."""
