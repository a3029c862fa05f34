"""The one training loop, ray picking, the run folder and scoring."""
