"""What the data trains. Each objective is a module with its roles, its labels and its batch."""
