# shellcheck shell=bash disable=SC2154
# The first PATH takes the place of the distribution's folders. What scripts put before or after those stays there.

aenv_rest=${PATH-}: aenv_before='' aenv_after='' aenv_passed=''
while [[ $aenv_rest ]]; do
    aenv_folder=${aenv_rest%%:*} aenv_rest=${aenv_rest#*:}
    case $aenv_folder in
    '') ;;
    /bin | /sbin | /usr/bin | /usr/sbin | /usr/games | /usr/local/bin | /usr/local/sbin | /usr/local/games)
        aenv_passed=yes
        ;;
    *) if [[ $aenv_passed ]]; then aenv_after+=:$aenv_folder; else aenv_before+=$aenv_folder:; fi ;;
    esac
done
export PATH=$aenv_before$aenv_path$aenv_after
unset aenv_rest aenv_before aenv_after aenv_passed aenv_folder
