from bn3dlab.cli import main

main(prog_name="bn3dlab")
