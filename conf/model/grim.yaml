# Gives everything until the others have once given less than everything, and then nothing.
id: grim
display_name: Grim
rule: "0 if history | selectattr('others_mean', 'lt', endowment) | list else endowment"
hardware: none (scripted)
