from text_generation_server.cli import main

main()
