"""How a model is split over ranks, and how they reach each other."""
