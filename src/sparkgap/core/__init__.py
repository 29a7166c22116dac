"""What every layer above shares: errors, values, stored files and text."""
