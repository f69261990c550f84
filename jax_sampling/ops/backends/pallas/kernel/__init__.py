"""What the TPU's kernel and the GPU's share: settings, masks, penalties, noise and the top-p rule."""
