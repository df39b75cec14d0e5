"""What several test files share. Test files never import from one another."""
