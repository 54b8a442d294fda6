"""What runs planned and found, and what that says of the champion."""
