"""Run and group directories: reading, atomic writing and format migrations."""
