"""Saving a job's state: to disk through torch.distributed.checkpoint, and to its peers' memory."""
