"""`jax-sampling check-device`: are the back ends right on this device, and how fast are they?"""
