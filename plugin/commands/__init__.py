"""The commands' arguments and help. Heavy imports wait inside them, so that help is instant."""
