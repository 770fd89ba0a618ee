"""Operations on boxes, anchors and images."""
