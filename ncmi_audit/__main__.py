from ncmi_audit.cli import main

main()
