"""What operators watch: metrics, logs and traces, all derived from recorded runs."""
