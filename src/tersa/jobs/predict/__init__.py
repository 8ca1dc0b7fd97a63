"""Running a model on new images: in a service, into a file, or on a cluster."""
