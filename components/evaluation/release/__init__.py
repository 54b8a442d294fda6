"""What a trained model needs before it is used: calibrated scores, a threshold and an export."""
