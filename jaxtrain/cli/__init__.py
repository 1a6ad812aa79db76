"""The commands: the only code that sets process-wide state or exits."""
