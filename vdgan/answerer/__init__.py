"""The answerer of Wu et al. (2018). Equation numbers refer to that paper."""
