"""Tare's collectives and recorder among the ranks of a torch.distributed group."""
