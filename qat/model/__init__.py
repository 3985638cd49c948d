"""Operations on a whole model."""
