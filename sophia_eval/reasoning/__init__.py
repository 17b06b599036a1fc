"""What a response is made of: thinking, steps, pieces and states. No model is needed here."""
