"""Other libraries' models, imported into ours."""
