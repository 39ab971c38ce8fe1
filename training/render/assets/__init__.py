"""Downloads third-party models and images, and converts them into an asset library."""
