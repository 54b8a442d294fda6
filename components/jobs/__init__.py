"""What is to be trained, settled before any accelerator is rented."""
