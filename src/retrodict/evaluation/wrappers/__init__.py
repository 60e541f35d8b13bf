"""Wrappers that each add one behaviour to a `ForwardModel`. `ModelEvaluator` composes them."""
