"""What every command needs and no lesson does: flags, messages, devices, and the checking of settings."""
