"""RetinaNet, its postprocessor and its file format."""
