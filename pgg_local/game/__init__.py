"""The rules of the game, its stages and its scripted strategies. There is no text and no model here."""
