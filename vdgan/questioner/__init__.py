"""The questioner of Zhou et al.: its networks, the game, and their training steps."""
