from camels_lake.cli import main

main(prog_name="camels-lake")
