"""COCO and LVIS metrics, confidence intervals, score thresholds, error analysis and the report."""
