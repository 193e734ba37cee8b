"""The stages without DVC: all in one folder, a corpus in one pass, and visual BPE on loose files."""
