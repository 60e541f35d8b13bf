"""The values of the forecasts at the posterior draws."""
