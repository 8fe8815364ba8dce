"""Pipeline parallelism, on the schedules of torch.distributed.pipelining."""
