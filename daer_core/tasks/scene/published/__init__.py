"""The Plugin Network, and the ResNet-18 seeding models and rejectors, as published."""
