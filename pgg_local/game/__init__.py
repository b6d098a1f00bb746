"""The rules of the game and its scripted strategies. Imports nothing else of ours."""
