"""Push notifications: where a task's updates are to go, and taking them there."""
