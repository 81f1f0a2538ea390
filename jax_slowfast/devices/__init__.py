"""How a model is spread over devices, and how much of their memory it takes."""
