"""The probe for a count of parameters, and its explanations."""
