"""The td3 command. A subcommand's module is imported only when it runs, to keep --help fast."""
