"""Local folders and object storage behind one face."""
