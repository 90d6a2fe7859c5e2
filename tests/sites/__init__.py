"""What a site's administrator sets up and relies on."""
