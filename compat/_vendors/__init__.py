"""`redirect_imports`: an import hook that gives a vendor's package the names of torch 2.3."""
