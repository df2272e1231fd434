"""All that knows of DDP, FSDP2, DTensor or TorchRec. Internal."""
